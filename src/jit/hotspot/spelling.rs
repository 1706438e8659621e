//! A method's name as `jcmd Compiler.perfmap` spells it.

use crate::demangle::Demangle;

/// Takes one type off the front of a descriptor.
fn take_type(rest: &mut &str) -> Option<String> {
    let element = rest.trim_start_matches('[');
    let dimensions = "[]".repeat(rest.len() - element.len());
    let (name, after) = match element.split_at_checked(1)? {
        ("L", class) => class.split_once(';')?,
        (letter, after) => (
            ["byte", "char", "double", "float", "int", "long", "short", "void", "boolean"]["BCDFIJSVZ".find(letter)?],
            after,
        ),
    };
    *rest = after;
    Some(name.replace('/', ".") + &dimensions)
}

/// `raw` is like `java/lang/String.indexOf(I)I`.
pub(super) fn spell(raw: &str, style: Demangle) -> Option<String> {
    let (class, rest) = raw.split_once('.').filter(|_| style != Demangle::None)?;
    let (method, mut descriptor) = rest.rsplit_once('(')?;
    // A hidden class has its address in its name.
    let name = format!("{}.{method}", class.replace('/', ".").replace("+0x", "/0x"));
    if style != Demangle::Full {
        return Some(name);
    }
    let parameters: Vec<_> = std::iter::from_fn(|| take_type(&mut descriptor)).collect();
    Some(format!("{} {name}({})", take_type(&mut descriptor.strip_prefix(')')?)?, parameters.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_style() {
        let raw = "a/B$$Lambda+0x01.<init>([[ILjava/lang/String;Z)[J";
        let spelled =
            [Demangle::Short, Demangle::Full, Demangle::None].map(|style| spell(raw, style).unwrap_or(raw.into()));
        assert_eq!(
            spelled,
            ["a.B$$Lambda/0x01.<init>", "long[] a.B$$Lambda/0x01.<init>(int[][], java.lang.String, boolean)", raw]
        );
    }
}
