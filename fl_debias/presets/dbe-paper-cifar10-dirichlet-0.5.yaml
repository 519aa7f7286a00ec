# As dbe-paper-cifar10, under Dirichlet(0.5).
preset: dbe-paper-cifar10
partition: {alpha: 0.5}
