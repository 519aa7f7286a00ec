# As dbe-paper-cifar10, with 2 classes on each client.
preset: dbe-paper-cifar10
partition: {kind: pathological, classes: 2}
