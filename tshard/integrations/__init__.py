"""Other libraries: their tensors, trainers and file formats."""
