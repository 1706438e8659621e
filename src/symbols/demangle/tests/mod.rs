mod differential;
mod hostile;
mod tables;

use super::itanium::{Declined, Itanium};
use super::{Demangle, Demangler};

/// The shown form of `name`. Also checks that what the buffer held before is left alone.
fn show(name: &str, style: Demangle) -> String {
    let mut out = String::from("before<");
    Demangler::default().write(name, style, &mut out);
    out.strip_prefix("before<")
        .expect("earlier output is kept")
        .to_owned()
}

/// What the fast C++ demangler alone makes of `name`.
fn fast(name: &str, full: bool) -> Result<String, Declined> {
    let mut out = String::new();
    Itanium::default().write(name, full, &mut out).map(|()| out)
}
