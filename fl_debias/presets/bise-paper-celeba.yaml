# The BISE paper's recipe on CelebA (blond hair, biased by sex), with a pretrained ResNet-18.
preset: bise-paper-biased-mnist
rounds: 50
data:
  name: celeba
  label: Blond_Hair
  bias: Male
  image_size: 224
  pixels: imagenet
  balanced_splits: true
model: {name: resnet18, pretrained: imagenet, init: default}
train: {optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant, augment: flip}
bise:
  batch_size: 256
  max_rows: null
  weighting: group
  select: best
  weigh_validation: false
  augment: flip
  finetune: {lr: 1e-3, augment: flip}
