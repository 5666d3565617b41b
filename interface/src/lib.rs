//! A small interface to tensor compute, with backends chosen at run time
