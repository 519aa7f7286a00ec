# The default for your own texts: a bag of words. Set model.name=transformer for BERT.
preset: own-table
rounds: 10
data: {name: text}
