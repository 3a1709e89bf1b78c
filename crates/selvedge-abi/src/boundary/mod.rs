//! Where C's arguments become Rust's values, and Rust's results C's codes.
//!
//! An entry point is a safe function. [`slot`] makes a C function of it, which converts the
//! arguments to the types of its parameters, stops a panic, and converts the result back.
//!
//! # The pointer rules
//! C keeps the contract of the call's manual page: a pointer is null or valid for what the page
//! says, and an object is used only until it is closed. Each parameter type says what that comes to
//! for its own pointers, and safe code cannot make a value of one from a pointer. So the one thing
//! to check by eye is that an entry point's parameters say what its manual page says.
//!
//! A null pointer, an object of the wrong kind and an unknown flag are answered with an error code.

#[macro_use]
mod argument;
#[macro_use]
mod slot;
#[macro_use]
mod object;
#[macro_use]
pub mod heap;
#[macro_use]
pub mod variadic;

mod code;
mod command;
mod pointer;

pub use argument::{Argument, Optional, Pointer, convert};
pub use code::{Code, INVALID, Result, only, require};
pub use command::Command;
pub use object::{Fid, Held, Identity, Kind, NO_OPERATIONS, New, Object, Own, operations};
pub use pointer::{
    Context, Given, Holds, InOut, Out, Raw, Reply, Room, array, error_entry, prefix, text,
};
pub use slot::{Either, Ignored, OrElse, Steps, enter, slot, unsupported};
