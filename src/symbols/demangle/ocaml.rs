//! OCaml names: `camlList__map_123` is `List.map_123`.

/// Appends `symbol` demangled, and returns whether that worked.
pub(super) fn write(symbol: &str, out: &mut String) -> bool {
    let Some(name) = demangled(symbol) else {
        return false;
    };
    out.push_str(&name);
    true
}

fn demangled(symbol: &str) -> Option<String> {
    let path = symbol.strip_prefix("caml")?;
    // A module's name starts with a capital, unlike the runtime's own `caml_alloc`.
    if !path.starts_with(|c: char| c.is_ascii_uppercase()) {
        return None;
    }
    let dotted = path.replace("__", ".");
    let mut parts = dotted.split('$').map(str::as_bytes);
    let mut bytes = parts.next()?.to_vec();
    for part in parts {
        // `$xx` is a byte in hexadecimal. Any other `$` stands for itself.
        if let Some((digits, rest)) = part.split_at_checked(2)
            && let Ok(byte) = hex::decode(digits)
        {
            bytes.extend(byte);
            bytes.extend(rest);
        } else {
            bytes.push(b'$');
            bytes.extend(part);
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
