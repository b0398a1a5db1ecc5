"""One reader for each file format. A reader describes its arrays first, and fills them later.

formats  chooses the reader; a new format gets its branch here
stored   what every reader returns
flat     arrays in one piece; `headers` parses npy and IDX, and `npz` their archives
hdf5     HDF5, with `blocks` for chunks, `gaps` for missing data, and `bit_fields`
matlab   MATLAB before version 7.3; `mat5` checks what SciPy does not
"""
