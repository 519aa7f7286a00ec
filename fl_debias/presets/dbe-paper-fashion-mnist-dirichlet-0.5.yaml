# As dbe-paper-fashion-mnist, under Dirichlet(0.5).
preset: dbe-paper-fashion-mnist
partition: {alpha: 0.5}
