"""Hosts: network namespaces that are joined to each other by veth pairs, and to nothing else."""

import ctypes
import itertools
import os
import shutil
import subprocess

import pytest

_NEW_NETWORK = 0x40000000  # CLONE_NEWNET


def _unshare(state):
    return ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0


def _enter(state, pid):
    with open(f"/proc/{pid}/ns/net") as network:
        assert ctypes.CDLL(None).setns(network.fileno(), _NEW_NETWORK) == 0


def ip(state, command):
    return subprocess.run(["ip", *command.split()], capture_output=True, text=True, timeout=60).stderr


class Host:
    """Starts actors as `Actors` does, so a `Job` can be put on it. Its namespace ends with its last process."""

    def __init__(self, actors, address):
        self.address, self.env = address, {}
        self._actors, self.keeper = actors, actors.start()
        self.pid = self.keeper.pid
        if not shutil.which("ip"):
            pytest.skip("needs the ip command, of iproute2")
        if not self.keeper.run(_unshare):
            pytest.skip("cannot make a network namespace: that takes CAP_SYS_ADMIN")
        self.ip("link set lo up")

    def ip(self, command):
        assert self.keeper.run(ip, command) == ""

    def start(self, env=None):
        actor = self._actors.start({**self.env, **(env or {})})
        actor.run(_enter, self.pid)
        assert os.readlink(f"/proc/{actor.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        return actor


def two_hosts(actors):
    near, far = Host(actors, "10.77.0.1"), Host(actors, "10.77.0.2")
    if trouble := near.keeper.run(ip, f"link add name wire type veth peer name wire netns {far.pid}"):
        pytest.skip(f"cannot make a veth pair: {trouble}")
    for host in (near, far):
        host.ip(f"address add {host.address}/24 dev wire")
        host.ip("link set wire up")
    return near, far


def switched_hosts(actors, count):
    switch, hosts = Host(actors, None), [Host(actors, f"10.77.0.{number + 1}") for number in range(count)]
    if trouble := switch.keeper.run(ip, "link add name switch up type bridge"):
        pytest.skip(f"cannot make a bridge: {trouble}")
    for number, host in enumerate(hosts):
        switch.ip(f"link add name port{number} up master switch type veth peer name wire netns {host.pid}")
        host.ip(f"address add {host.address}/24 dev wire")
        host.ip("link set wire up")
    return hosts


class InTurn:
    """Starts each actor on the next host."""

    def __init__(self, *hosts):
        self._hosts = itertools.cycle(hosts)

    def start(self, env=None):
        return next(self._hosts).start(env)
