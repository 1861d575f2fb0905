# Muon for the layer's matrices, AdamW for the head and the norms. Its updates are scaled to the size of AdamW's.
name: muon
