"""Operations that XLA runs slowly on a CPU, as actions that compute the same from faster ones.

A backend's reader puts them in the listing. They take floats of 32 bits, with the channels last.
Each chooses its way by its shapes alone.

window         which elements a convolution or a pooling reads for each of its results
primitives     what they need of XLA, beyond `keras.ops`
pooling        maxima and sums over windows, and their gradients
convolutions   dense convolutions, and their gradients
narrow         those between few channels
cropped        those over images so small that much of what they read is padding
depthwise      those with a kernel for each channel
"""
