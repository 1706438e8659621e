//! OCaml names: `camlList__map_123` is `List.map_123`.

/// `name` demangled, if it is one.
pub(super) fn demangled(name: &str) -> Option<String> {
    let dotted = name.strip_prefix("caml").filter(|rest| rest.starts_with(|c: char| c.is_ascii_uppercase()))?;
    let dotted = dotted.replace("__", ".");
    let mut parts = dotted.split('$').map(str::as_bytes);
    let mut bytes = parts.next()?.to_vec();
    // `$xx` is a byte in hexadecimal.
    for part in parts {
        match part.get(..2).and_then(|digits| hex::decode(digits).ok()) {
            Some(byte) => bytes.extend(byte.iter().chain(&part[2..])),
            None => bytes.extend(b"$".iter().chain(part)),
        }
    }
    String::from_utf8(bytes).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn modules_operators_and_what_is_no_ocaml_name() {
        for (name, shown) in [
            ("camlList__map_123", Some("List.map_123")),
            ("camlStdlib__$2b$2B_7", Some("Stdlib.++_7")),
            ("camlA___b$x1$", Some("A._b$x1$")),
            ("camlA__$ff", None),
            ("caml_alloc", None),
            ("caml", None),
        ] {
            assert_eq!(super::demangled(name).as_deref(), shown, "{name}");
        }
    }
}
