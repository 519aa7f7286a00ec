# As dbe-paper-tiny-imagenet, under Dirichlet(0.5).
preset: dbe-paper-tiny-imagenet
partition: {alpha: 0.5}
