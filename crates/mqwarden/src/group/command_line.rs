//! Derives the command that executes a preview from the command that requested it.

use mqwarden_i18n::quote_argument;

/// Replaces the password of each URL in `argument`. It may also replace the rest of a list of URLs.
fn mask_password(argument: &str) -> String {
    let parts = argument.split_once("://").and_then(|(scheme, remainder)| {
        let (login, address) = remainder.rsplit_once('@')?;
        Some((scheme, login.split_once(':')?.0, address))
    });
    parts.map_or(argument.to_owned(), |(scheme, username, address)| format!("{scheme}://{username}:PASSWORD@{address}"))
}

/// Returns `arguments` as a shell command, with the values in `flags` and with `--execute`.
fn format_command(mut arguments: impl Iterator<Item = String>, flags: &[(&str, Option<String>)]) -> String {
    let mut command = vec!["mqwarden".to_owned()];
    let mut positionals = Vec::new();
    while let Some(argument) = arguments.next() {
        let is_flag = |name: &str| flags.iter().any(|(flag, _)| *flag == name);
        if argument == "--" {
            positionals.push(argument);
            positionals.extend(arguments.by_ref());
        } else if is_flag(&argument) {
            arguments.next();
        } else if !argument.split_once('=').is_some_and(|(name, _)| is_flag(name)) {
            command.push(mask_password(&argument));
        }
    }
    for (flag, value) in flags {
        command.extend(value.iter().flat_map(|value| [flag.to_string(), value.clone()]));
    }
    command.push("--execute".to_owned());
    Vec::from_iter(command.iter().chain(&positionals).map(|argument| quote_argument(argument))).join(" ")
}

/// Returns this process's command with the values in `flags`, and with `--execute`.
pub fn format_execute_command(flags: &[(&str, Option<String>)]) -> String {
    format_command(std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()), flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_replaced_and_passwords_are_masked() {
        let arguments = "group skip $(g) --topic=a --through 9 --rabbitmq http://u:secret@mq".split(' ');
        let flags = [("--topic", Some("b".to_owned())), ("--through", None)];
        assert_eq!(
            format_command(arguments.map(str::to_owned), &flags),
            "mqwarden group skip '$(g)' --rabbitmq http://u:PASSWORD@mq --topic b --execute"
        );
    }
}
