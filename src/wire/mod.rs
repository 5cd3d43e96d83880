//! Frames and value encodings. No I/O.
