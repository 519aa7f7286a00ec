# As dbe-paper-fashion-mnist, with 2 classes on each client.
preset: dbe-paper-fashion-mnist
partition: {kind: pathological, classes: 2}
