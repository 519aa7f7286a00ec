# The default for your own images below 64 pixels: the compact network, from scratch.
rounds: 12
evaluate_every: 2
data: {name: image-folders}
partition: {kind: iid}
model: {name: compact}
train: {lr: 0.03, clip: 2}
dbe: {kappa: 0.05}
bise:
  steps: 80
  finetune: {steps: 300, rounds: 30, lr: 0.05, augment: affine}
