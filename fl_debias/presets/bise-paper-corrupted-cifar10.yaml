# The BISE paper's recipe on Corrupted-CIFAR10 at rho 0.99, with a pretrained ResNet-18.
preset: bise-paper-biased-mnist
rounds: 200
data: {name: corrupted-cifar10, rho: 0.99, pixels: cifar}
model: {name: resnet18, pretrained: imagenet, init: default}
train: {optimizer: adam, lr: 1e-3, batch_size: 256, schedule: cosine, augment: crop-flip}
bise:
  batch_size: 256
  max_rows: null
  augment: crop-flip
  finetune: {augment: crop-flip}
