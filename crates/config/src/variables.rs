//! Expands `${NAME}` and `${NAME:-default}` in config values. Any other `$` is literal, since passwords may contain it.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The error is the name of the first unset variable. `$${` is an escaped `${`.
pub fn expand_variables(text: &str, environment: Environment) -> Result<String, String> {
    let mut output = String::new();
    let mut rest = text;
    while let Some((before, remainder)) = rest.split_once("${") {
        let Some((reference, after)) = remainder.split_once('}') else { break };
        let is_in_userinfo = text[..text.len() - rest.len() + before.len()].contains("://") && after.contains('@');
        rest = after;
        if let Some(before) = before.strip_suffix('$') {
            output.extend([before, "${", reference, "}"]);
            continue;
        }
        let (name, default) =
            reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
        let environment_value = environment(name).filter(|value| default.is_none() || !value.is_empty());
        let value = environment_value.or(default.map(str::to_owned)).ok_or(name)?;
        output.push_str(before);
        if is_in_userinfo {
            // A password may contain `/`, `#` or `@`, which would end the URL's userinfo.
            output.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            output.push_str(&value);
        }
    }
    Ok(output + rest)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn get_test_variable(name: &str) -> Option<String> {
        (name == "P").then(|| "a/b@${P}".into())
    }

    #[test]
    fn variables_are_expanded_once_and_encoded_in_userinfo() {
        let expanded = |text| expand_variables(text, &get_test_variable);
        assert_eq!(expanded("${P} $P $${P} ${Q:-q}").unwrap(), "a/b@${P} $P ${P} q");
        assert_eq!(expanded("mysql://u:${P}@db/x").unwrap(), "mysql://u:a%2Fb%40%24%7BP%7D@db/x");
        assert_eq!(expanded("x${Q}"), Err("Q".into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn text_without_a_variable_is_unchanged(text in "[$}a密@:/]{0,20}") {
            prop_assert_eq!(expand_variables(&text, &get_test_variable), Ok(text));
        }
    }
}
