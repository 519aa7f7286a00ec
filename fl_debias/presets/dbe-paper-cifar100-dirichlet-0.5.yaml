# As dbe-paper-cifar100, under Dirichlet(0.5).
preset: dbe-paper-cifar100
partition: {alpha: 0.5}
