# For your own texts with model.pretrained=false: an MLP on a bag of words.
preset: own-table
rounds: 10
data: {name: text}
