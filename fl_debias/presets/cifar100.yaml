# CIFAR-100 over 20 label-skewed clients, split as in the DBE paper: our recipe for two cores.
preset: fashion-mnist-long
rounds: 60
evaluate_every: 20
data: {name: cifar100}
algorithm: {name: fedavgm}
model: {width: 1.5}
train: {lr: 0.04, augment: crop-flip}
