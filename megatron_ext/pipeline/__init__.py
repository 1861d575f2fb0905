"""The steps from a corpus to an exported draft with its model card, which several stages share."""
