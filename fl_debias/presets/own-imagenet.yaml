# The default for your own images with model.name=resnet18 or mobilenet-v2 and model.pretrained.
rounds: 6
evaluate_every: 2
data: {name: image-folders, pixels: imagenet}
partition: {kind: iid}
model: {name: resnet18, pretrained: imagenet}
train: {lr: 0.003, epochs: 1, batch_size: 16, clip: 2, schedule: cosine}
dbe: {kappa: 0.05}
bise:
  steps: 30
  batch_size: 32
  finetune: {steps: 50, rounds: 10, batch_size: 32, lr: 0.003}
