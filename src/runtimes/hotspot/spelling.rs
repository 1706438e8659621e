//! A method's name as `jcmd Compiler.perfmap` spells it.

use crate::symbols::demangle::Demangle;

fn primitive_type(letter: &str) -> Option<&'static str> {
    Some(match letter {
        "B" => "byte",
        "C" => "char",
        "D" => "double",
        "F" => "float",
        "I" => "int",
        "J" => "long",
        "S" => "short",
        "V" => "void",
        "Z" => "boolean",
        _ => return None,
    })
}

/// Takes one type off the front of a descriptor.
fn take_type(descriptor: &mut &str) -> Option<String> {
    let element = descriptor.trim_start_matches('[');
    let dimensions = "[]".repeat(descriptor.len() - element.len());
    let (name, rest) = match element.split_at_checked(1)? {
        ("L", class) => class.split_once(';')?,
        (letter, rest) => (primitive_type(letter)?, rest),
    };
    *descriptor = rest;
    Some(name.replace('/', ".") + &dimensions)
}

/// `raw` is like `java/lang/String.indexOf(I)I`. `None` if it is to be shown as it is.
pub(super) fn spell(raw: &str, style: Demangle) -> Option<String> {
    if style == Demangle::None {
        return None;
    }
    let (class, rest) = raw.split_once('.')?;
    let (method, mut descriptor) = rest.rsplit_once('(')?;
    // A hidden class has its address in its name.
    let class = class.replace('/', ".").replace("+0x", "/0x");
    if style != Demangle::Full {
        return Some(format!("{class}.{method}"));
    }
    let mut parameters = Vec::new();
    while let Some(parameter) = take_type(&mut descriptor) {
        parameters.push(parameter);
    }
    let parameters = parameters.join(", ");
    let result = take_type(&mut descriptor.strip_prefix(')')?)?;
    Some(format!("{result} {class}.{method}({parameters})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_style() {
        let raw = "a/B$$Lambda+0x01.<init>([[ILjava/lang/String;Z)[J";
        let spelled = [Demangle::Short, Demangle::Full, Demangle::None]
            .map(|style| spell(raw, style).unwrap_or(raw.into()));
        assert_eq!(
            spelled,
            [
                "a.B$$Lambda/0x01.<init>",
                "long[] a.B$$Lambda/0x01.<init>(int[][], java.lang.String, boolean)",
                raw
            ]
        );
    }
}
