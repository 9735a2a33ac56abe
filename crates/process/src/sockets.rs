//! Lists the TCP connections of a process tree.

use std::{collections::HashSet, net::SocketAddr};

use procfs::{
    net::TcpState,
    process::{FDTarget, Process},
};

use crate::ProcessTree;

#[derive(Default)]
pub struct Connections {
    /// The local address of each of the tree's connections.
    pub local_addresses: Vec<SocketAddr>,
    /// True if the tree is connected to an address that this process is also connected to, and no other process on the
    /// host is connected to such an address.
    pub is_exclusive: bool,
}

fn list_socket_inodes(process: procfs::ProcResult<Process>) -> impl Iterator<Item = u64> {
    let files = process.and_then(|process| process.fd()).into_iter().flatten().flatten();
    files.filter_map(|file| if let FDTarget::Socket(inode) = file.target { Some(inode) } else { None })
}

fn canonicalize_address(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
/// The connections of another user's process are not visible, and are omitted.
pub fn list_connections(process_tree: &ProcessTree) -> Connections {
    let tree_inodes = HashSet::<u64>::from_iter(
        process_tree.list_pids().into_iter().flat_map(|pid| list_socket_inodes(Process::new(pid))),
    );
    let own_inodes = HashSet::<u64>::from_iter(list_socket_inodes(Process::myself()));
    let entries = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let open_sockets = entries.filter(|socket| matches!(socket.state, TcpState::Established | TcpState::CloseWait));
    let open_sockets = Vec::from_iter(open_sockets);

    let own_sockets = open_sockets.iter().filter(|socket| own_inodes.contains(&socket.inode));
    let broker_addresses =
        HashSet::<_>::from_iter(own_sockets.map(|socket| canonicalize_address(socket.remote_address)));
    let client_sockets = Vec::from_iter(open_sockets.iter().filter(|socket| {
        broker_addresses.contains(&canonicalize_address(socket.remote_address)) && !own_inodes.contains(&socket.inode)
    }));
    let tree_sockets = open_sockets.iter().filter(|socket| tree_inodes.contains(&socket.inode));
    Connections {
        is_exclusive: !client_sockets.is_empty()
            && client_sockets.iter().all(|socket| tree_inodes.contains(&socket.inode)),
        local_addresses: tree_sockets.map(|socket| canonicalize_address(socket.local_address)).collect(),
    }
}
