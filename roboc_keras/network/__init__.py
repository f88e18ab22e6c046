"""A network as data: plain operations with shapes and weights, and the importer of Keras models."""
