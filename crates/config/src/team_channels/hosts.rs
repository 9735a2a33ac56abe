//! The hosts to which a team's channel may send. Without this check, an editor could make the server send requests to
//! any address in its network.

use url::{Host, Origin, Url};

/// An item of `allowed_hosts`.
#[derive(Clone, Debug)]
pub enum AllowedHost {
    /// One scheme, host and port.
    Origin(Origin),
    /// HTTPS on the default port of every subdomain. Holds the domain with a leading dot.
    Subdomains(String),
}

impl AllowedHost {
    /// Parses `HOST`, `*.DOMAIN`, or an origin such as `http://HOST:8080`. The error does not quote `text`, which may be
    /// a whole webhook URL.
    pub fn parse(text: &str) -> Result<Self, String> {
        let build_error = || {
            r#"an item is not a host; write "hooks.example.com", "*.example.com" or "http://gateway:8080", with no path"#
                .to_owned()
        };
        if let Some(domain) = text.strip_prefix("*.") {
            return match Host::parse(domain) {
                Ok(Host::Domain(domain)) if domain.trim_matches('.').contains('.') && !domain.contains('*') => {
                    Ok(Self::Subdomains(format!(".{domain}")))
                }
                _ => Err(build_error()),
            };
        }
        let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("https://{text}")) };
        let is_origin = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && url.as_str() == format!("{}/", url.origin().ascii_serialization())
        };
        let url = url.ok().filter(|url| is_origin(url) && !text.contains('*')).ok_or_else(build_error)?;
        Ok(Self::Origin(url.origin()))
    }

    fn matches(&self, url: &Url) -> bool {
        match self {
            Self::Origin(origin) => url.origin() == *origin,
            Self::Subdomains(suffix) => get_https_domain(url)
                .and_then(|domain| domain.strip_suffix(suffix.as_str()))
                .is_some_and(|subdomain| !subdomain.is_empty()),
        }
    }
}

/// Returns the domain of `url` if it uses HTTPS on the default port.
fn get_https_domain(url: &Url) -> Option<&str> {
    url.domain().filter(|_| url.scheme() == "https" && url.port().is_none())
}

/// Accepts `url` if it is on one of `service_hosts` or `allowed_hosts`. The error quotes only the origin of `url`.
pub fn check_url(url: &Url, service_hosts: &[&str], allowed_hosts: &[AllowedHost]) -> Result<(), String> {
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the URL contains a user name or a password; remove them".into());
    }
    if get_https_domain(url).is_some_and(|domain| service_hosts.contains(&domain))
        || allowed_hosts.iter().any(|host| host.matches(url))
    {
        return Ok(());
    }
    let origin = url.origin().ascii_serialization();
    let alternative = match service_hosts {
        [] => String::new(),
        hosts => format!("use https://{}, or ", hosts.join(" or https://")),
    };
    Err(format!(
        "{origin:?} is not an allowed host; {alternative}ask an admin to add it to allowed_hosts in [team_channels]"
    ))
}
