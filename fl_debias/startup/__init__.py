"""From what each client may tell about its data to the schema that all of them use."""
