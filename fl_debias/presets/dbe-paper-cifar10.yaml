# The DBE paper's recipe on CIFAR-10, under Dirichlet(0.1).
preset: dbe-paper-fashion-mnist
data: {name: cifar10}
