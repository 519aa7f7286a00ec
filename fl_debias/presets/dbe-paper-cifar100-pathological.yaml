# As dbe-paper-cifar100, with 10 classes on each client.
preset: dbe-paper-cifar100
partition: {kind: pathological, classes: 10}
