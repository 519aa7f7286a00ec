# As dbe-paper-tiny-imagenet, with 20 classes on each client.
preset: dbe-paper-tiny-imagenet
partition: {kind: pathological, classes: 20}
