//! Identifies the group members that belong to the supervised process. An ambiguous member is `Ownership::Unknown`.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use crate::{glob::Glob, snapshot::Member};

/// The TCP connections of the supervised process.
#[derive(Clone, Debug, Default)]
pub struct ProcessSockets {
    /// The local address of each connection.
    pub sockets: Vec<SocketAddr>,
    /// The process is connected to the brokers, and no other process on the host is.
    pub is_only_client: bool,
}

impl ProcessSockets {
    /// Returns whether `member` has the address and port of one of the sockets.
    pub(super) fn has_connection(&self, member: &Member) -> bool {
        parse_address(member).zip(member.port).is_some_and(|socket| self.sockets.contains(&socket.into()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ownership {
    Local,
    Unknown,
    Remote,
}

/// The identification of one run of the process in one group.
#[derive(Debug, Default)]
pub(super) struct Identity {
    addresses: BTreeSet<IpAddr>,
    local_members: Vec<Arc<Member>>,
    is_identified: bool,
    /// The broker has listed a member with a local address, so there is no NAT in between.
    has_untranslated_address: bool,
    /// Several members without a port came from this host, and some may belong to another process.
    is_host_shared: bool,
}

fn parse_address(member: &Member) -> Option<IpAddr> {
    member.host.parse().ok().as_ref().map(IpAddr::to_canonical)
}

impl Identity {
    fn is_on_local_host(&self, member: &Member) -> bool {
        parse_address(member).is_some_and(|address| self.addresses.contains(&address))
    }

    pub fn update_members(
        &mut self,
        members: &[Arc<Member>],
        client_id: Option<&Glob>,
        process_sockets: &ProcessSockets,
    ) {
        self.addresses.extend(process_sockets.sockets.iter().map(SocketAddr::ip));
        let host_member_count = members.iter().filter(|member| self.is_on_local_host(member)).count();
        self.has_untranslated_address |= host_member_count > 0;
        self.is_host_shared = !process_sockets.is_only_client && (self.is_host_shared || host_member_count > 1);
        let is_local = |member: &&Arc<Member>| match (client_id, member.port) {
            // Replicas often share a client id, so the host must match too.
            (Some(pattern), _) => {
                pattern.matches(&member.client_id) && (self.is_on_local_host(member) || !self.has_untranslated_address)
            }
            (None, Some(_)) => self.local_members.contains(member) || process_sockets.has_connection(member),
            (None, None) => self.is_on_local_host(member) && !self.is_host_shared,
        };
        self.local_members = members.iter().filter(is_local).cloned().collect();
        let is_matched_by_host = client_id.is_none() && members.iter().any(|member| member.port.is_none());
        self.is_identified =
            !self.local_members.is_empty() || (self.is_identified && !(is_matched_by_host && self.is_host_shared));
    }

    pub fn get_ownership(&self, member: &Arc<Member>) -> Ownership {
        if self.local_members.contains(member) {
            Ownership::Local
        } else if self.is_identified || (self.has_untranslated_address && !self.is_on_local_host(member)) {
            Ownership::Remote
        } else {
            Ownership::Unknown
        }
    }

    /// Returns whether `member` is local, or is on the local host and has no port that could rule it out.
    pub fn is_probably_local(&self, member: &Arc<Member>) -> bool {
        match self.get_ownership(member) {
            Ownership::Local => true,
            Ownership::Unknown => member.port.is_none() && self.is_on_local_host(member),
            Ownership::Remote => false,
        }
    }

    pub fn is_member(&self) -> bool {
        !self.local_members.is_empty()
    }

    /// Returns whether the process was a member and no longer is.
    pub fn is_missing(&self) -> bool {
        self.is_identified && self.local_members.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::{Ownership::*, *};

    fn build_member(host: &str, port: Option<u16>, client_id: &str) -> Arc<Member> {
        Arc::new(Member { host: host.into(), port, client_id: client_id.into() })
    }

    fn classify_members(members: &[Arc<Member>], client_id: Option<&str>, is_only_client: bool) -> Vec<Ownership> {
        let mut identity = Identity::default();
        let sockets = vec!["10.0.0.7:4000".parse().unwrap()];
        identity.update_members(
            members,
            client_id.map(Glob::new).as_ref(),
            &ProcessSockets { sockets, is_only_client },
        );
        members.iter().map(|member| identity.get_ownership(member)).collect()
    }

    #[test]
    fn port_distinguishes_replicas_on_one_host() {
        let members = [build_member("::ffff:10.0.0.7", Some(4000), "a"), build_member("10.0.0.7", Some(4001), "b")];
        assert_eq!(classify_members(&members, None, false), [Local, Remote]);
        // A proxy on this host has ports of its own.
        assert_eq!(classify_members(&members[1..], None, true), [Unknown]);
    }

    #[test]
    fn host_identifies_only_its_single_client() {
        let members = [
            build_member("10.0.0.8", None, "a"),
            build_member("10.0.0.7", None, "a"),
            build_member("10.0.0.7", None, "b"),
        ];
        assert_eq!(classify_members(&members[..2], None, false), [Remote, Local]);
        assert_eq!(classify_members(&members, None, true), [Remote, Local, Local]);
        assert_eq!(classify_members(&members, None, false), [Remote, Unknown, Unknown]);
        assert_eq!(classify_members(&members, Some("a"), false), [Remote, Local, Remote]);
        // Behind NAT.
        assert_eq!(classify_members(&members[..1], None, true), [Unknown]);
    }

    #[test]
    fn remaining_member_on_shared_host_is_not_classified_as_local() {
        let members = [build_member("10.0.0.7", None, "a"), build_member("10.0.0.7", None, "b")];
        let process_sockets = ProcessSockets { sockets: vec!["10.0.0.7:4000".parse().unwrap()], is_only_client: false };
        let mut identity = Identity::default();
        for present_members in [&members[..1], &members[..], &members[1..]] {
            identity.update_members(present_members, None, &process_sockets);
        }
        assert_eq!((identity.get_ownership(&members[1]), identity.is_missing()), (Unknown, false));
    }
}
