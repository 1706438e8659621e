//! Options in another program's command line.

use crate::base::text::Name;

/// The value of the first `--name=value` or `--name value`. One dash will do too, as it does in Go programs.
pub(super) fn flag(arguments: &[Name], name: &str) -> Option<Name> {
    for (index, argument) in arguments.iter().enumerate() {
        let Some(option) = argument.strip_prefix(b"--").or(argument.strip_prefix(b"-")) else {
            continue;
        };
        match option.strip_prefix(name.as_bytes()) {
            Some([]) => return arguments.get(index + 1).cloned(),
            Some([b'=', value @ ..]) => return Some(Name::new(value)),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_an_option_gives_its_value() {
        for (line, value) in [
            ("runsc --root=/a", Some("/a")),
            ("runsc --root /a", Some("/a")),
            ("runsc -root /a --root=/b", Some("/a")),
            ("runsc --rootless=true", None),
            ("runsc root=/a", None),
            ("runsc --root", None),
        ] {
            let arguments: Vec<_> = line.split(' ').map(Name::new).collect();
            assert_eq!(flag(&arguments, "root"), value.map(Name::new), "{line}");
        }
    }
}
