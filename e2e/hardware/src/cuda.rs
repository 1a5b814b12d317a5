//! As much of `libcuda` as shows that a process could use a GPU.
#![allow(unsafe_code, non_snake_case)]

use std::io::ErrorKind;

use crate::export;

const NO_DEVICE: i32 = 100;

export! {
    fn cuInit(_flags: u32) {
        // No real driver is behind the node, so the best that can come of opening it is the error that says so.
        match std::fs::File::open("/dev/nvidiactl") {
            Err(error) if [ErrorKind::NotFound, ErrorKind::PermissionDenied].contains(&error.kind()) => Err(NO_DEVICE),
            _ => Ok(()),
        }
    }
}
