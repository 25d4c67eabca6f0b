"""A private Slurm whose nodes are separate machines to their jobs. It needs root.

The login node and n1 to n4 are each a set of Linux namespaces. So each has its own host name, process ids,
network, /tmp and /dev/shm. A bridge on the login node connects them, and no route leads out of it. They share
the submit folder, the users' homes, this project and its Python.

Slurm follows a job's processes with `proctrack/cgroup`, as it does on most sites. It then signals only the
task itself, and not the task's children.

Jobs belong to the users in `USERS`, who exist only on these machines.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.processes import ROOT, wait_for
from tests.support.slurm import NODES, Cluster, Job, not_installed, prepare_munge, reap, which

USERS = {"alice": 61001, "bob": 61002}
"""Each number is the user's id, and also the id of the user's only group."""
APPTAINER = ROOT / "build/matrix/apptainer"
"""The conda environment that `.ci/matrix nodes` installs."""

_LOGIN = "login"
_ADDRESSES = {name: f"10.213.0.{number}" for number, name in enumerate((_LOGIN, *NODES), start=1)}
_CONTROLLER_PORT = 6817
_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run")
_FREEZER = Path("/sys/fs/cgroup/freezer")

# From <sched.h> and <sys/mount.h>. Python has `os.unshare` only from 3.12, and no `mount`.
_NEW_MOUNTS, _NEW_CGROUPS, _NEW_HOST_NAME = 0x20000, 0x2000000, 0x4000000
_NEW_IPC, _NEW_PIDS, _NEW_NETWORK = 0x8000000, 0x20000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000


def _python_folders():
    """The folders that a job needs to run this Python, with its packages and this project."""
    folders = {Path(sys.base_prefix), Path(sys.prefix), ROOT}
    targets = {folder.resolve() for folder in folders}  # The virtual environment may be a symbolic link.
    return sorted((folders | targets) - {Path("/usr")})


class NodeCluster(Cluster):
    """`run` runs a command on the login node: as root, unless it is inside `as_user`."""

    def __init__(self, folder, **options):
        super().__init__(folder, proctrack="cgroup", **options)
        self._machines = {}
        self._user = None

    @staticmethod
    def unavailable():
        if os.geteuid() != 0:
            return "only root can create the namespaces of the nodes"
        if missing := [program for program in ("ip", "nsenter", "setpriv") if not which(program)]:
            return f"no {', '.join(missing)}: apt-get install iproute2 util-linux"
        return not_installed()

    def _addresses(self):
        nodes = "\n".join(f"NodeName={node} NodeAddr={_ADDRESSES[node]}" for node in NODES)
        return {"host": _LOGIN, "address": _ADDRESSES[_LOGIN], "port": _CONTROLLER_PORT, "nodes": nodes}

    def _start(self):
        self._write_shared_files()
        self.env["GLOO_SOCKET_IFNAME"] = "eth0"
        self.env.pop("TMPDIR", None)
        self.env.pop("XDG_STATE_HOME", None)  # It names a folder of root's. The users have homes instead.
        shared = [self.home, self.folder, *_python_folders()]
        for name in _ADDRESSES:
            self._machines[name] = _Machine(name, self.home, shared, self.env)
        for machine in self._machines.values():
            wait_for(machine.is_up, lambda: f"the machines:\n{self.logs}", 60)
        self._connect_machines()

        login = self._machines[_LOGIN]
        login.start_daemon(which("munged"), *prepare_munge(self.home))
        wait_for((self.home / "munge.sock").exists, lambda: f"munged:\n{self.logs}", 30)
        login.start_daemon(which("slurmctld"), "-D", "-c")
        # A node that finds no controller sleeps for a second or more before it tries again.
        wait_for(lambda: login.listens_on(_CONTROLLER_PORT), lambda: f"slurmctld:\n{self.logs}", 30)
        for node in NODES:
            (self.home / node).mkdir()
            self._machines[node].start_daemon(which("slurmd"), "-D", "-N", node)

    def _write_shared_files(self):
        (self.home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        hosts = ["127.0.0.1 localhost"]
        for name, address in _ADDRESSES.items():
            # torch looks a peer up by the IPv6 form of its address, and warns if it finds no name.
            hosts += [f"{address} {name}", f"::ffff:{address} {name}-ipv6"]
        passwd, group = ["root:x:0:0::/root:/bin/sh"], ["root:x:0:"]
        for user, uid in USERS.items():
            home = self.home_of(user)
            home.mkdir(mode=0o700, parents=True)
            os.chown(home, uid, uid)
            passwd.append(f"{user}:x:{uid}:{uid}::{home}:/bin/sh")
            group.append(f"{user}:x:{uid}:")
        (self.home / "etc").mkdir()
        for name, lines in {"hosts": hosts, "passwd": passwd, "group": group}.items():
            (self.home / "etc" / name).write_text("\n".join(lines) + "\n")
        self.home.chmod(0o755)
        (self.home / "calls").chmod(0o666)
        self.folder.chmod(0o1777)

    def _connect_machines(self):
        """The login node's eth0 is the bridge, and each node's eth0 is a virtual cable to it."""
        login = self._machines[_LOGIN]
        login.ip("link add eth0 type bridge")
        for node in NODES:
            self._machines[node].ip(f"link add eth0 type veth peer name {node} netns {login.pid}")
            login.ip(f"link set {node} master eth0 up")
        for name, machine in self._machines.items():
            machine.ip(f"address add {_ADDRESSES[name]}/24 dev eth0", "link set eth0 up", "link set lo up")

    def __exit__(self, *_):
        with contextlib.ExitStack() as steps:  # It takes every step, in reverse, even if one of them fails.
            steps.callback(shutil.rmtree, self.home)
            for machine in self._machines.values():
                steps.callback(machine.switch_off)

    def home_of(self, user):
        return self.home / "homes" / user

    @contextlib.contextmanager
    def as_user(self, user):
        before, self._user = self._user, user
        try:
            yield
        finally:
            self._user = before

    def run(self, *command, env=None, **how):
        prefix = ["nsenter", f"--target={self._machines[_LOGIN].pid}", "--all"]
        if user := self._user:
            prefix += ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
            env = {"HOME": self.home_of(user), "USER": user, "LOGNAME": user, **(env or {})}
        return super().run(*prefix, "env", f"--chdir={self.folder}", *command, env=env, **how)

    def sbatch(self, script, *script_args, user="alice", **how):
        with self.as_user(user):
            return super().sbatch(script, *script_args, **how)

    def job(self, job_id):
        return NodeJob(self, str(job_id).strip(), self._user)

    def take_nodes(self, nodes):
        with self.as_user("bob"):
            super().take_nodes(nodes)

    def pull_plug(self, node):
        """End all processes of a node at once. The other nodes get no answer from it, and no error."""
        # The cable goes first. Otherwise the kernel would tell the peers that each connection has closed.
        self._machines[_LOGIN].ip(f"link set {node} down")
        self._machines[node].switch_off()

    def mark_down(self, node):
        """Do now what Slurm does when a node has been silent for `SlurmdTimeout`, which is five minutes."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")

    def build_container(self):
        """Make an Apptainer image without Slurm's commands. Returns the options and the image for `exec`.

        The image is a folder with almost nothing in it. It borrows this machine's libraries and Python.
        """
        image = self.home / "image"
        for folder in ("usr/bin", "etc", "dev", "proc", "sys", "tmp", "var/tmp"):
            (image / folder).mkdir(parents=True)
        for name in ("passwd", "group", "hosts", "resolv.conf", "localtime"):
            (image / "etc" / name).touch()
        for name in ("bin", "lib", "lib64"):
            (image / name).symlink_to(f"usr/{name}")
        programs = [Path("/usr/bin/sh"), Path("/usr/bin/env")]
        if sys.base_prefix == "/usr":
            programs += Path("/usr/bin").glob("python3*")
        for program in programs:
            shutil.copy(program, image / "usr/bin")
        libraries = [folder for folder in (Path("/usr/lib"), Path("/usr/lib64")) if folder.exists()]
        return ["--userns", *(f"--bind={folder}" for folder in [*libraries, *_python_folders()]), str(image)]


class NodeJob(Job):
    """A job that its owner cancels, and that knows its nodes."""

    def __init__(self, cluster, job_id, user):
        super().__init__(cluster, job_id)
        self.user = user

    def _expand(self, names):
        return self.cluster.run("scontrol", "show", "hostnames", names).split()

    @property
    def nodes(self):
        """Those of the current start. With one task on each node, they are in the order of the ranks."""
        return self._expand(self._row().NodeList)

    @property
    def excluded_nodes(self):
        names = re.search(r"ExcNodeList=(\S+)", self.cluster.run("scontrol", "show", "job", self.id))[1]
        return [] if names == "(null)" else self._expand(names)

    def _wait_while_alive(self, condition, what, timeout):
        """Fail at once if the job ends first, instead of waiting for the timeout."""
        self._wait(lambda rows: condition() or self._end(self._row(rows)), what, timeout)
        assert condition(), f"job {self.id} ended as {self.state} before {what}, and wrote:\n{self.output}"

    def wait_for_output(self, text, count=1, timeout=120):
        self._wait_while_alive(lambda: self.output.count(text) >= count, f"{count} of {text!r}", timeout)

    def wait_for_restarts(self, count, timeout=120):
        self._wait_while_alive(lambda: self.restarts >= count, f"restart {count}", timeout)

    def cancel(self):
        with self.cluster.as_user(self.user):
            super().cancel()


class _Machine:
    """One machine, as the test sees it. Its first process runs `_init`, below a parent that runs `_keep`.

    It lives until the test closes the standard input of that process. So it also ends if the test is killed.
    """

    def __init__(self, name, home, shared, env):
        self._name = name
        self._up = home / f"{name}.up"
        command = [sys.executable, "-m", "tests.support.nodes", name, home, *shared]
        with (home / "daemons.log").open("a") as log:
            self._keeper = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=env,
                start_new_session=True,
            )

    def is_up(self):
        return self._up.exists()

    @property
    def pid(self):
        """The id that the machine's first process has outside the machine."""
        (init,) = psutil.Process(self._keeper.pid).children()
        return init.pid

    def ip(self, *commands):
        in_its_network = ["nsenter", f"--target={self.pid}", "--net", which("ip"), "-batch", "-"]
        subprocess.run(in_its_network, input="\n".join(commands), text=True, check=True, timeout=60)

    def listens_on(self, port):
        return f":{port:04X} 00000000:0000 0A " in Path(f"/proc/{self.pid}/net/tcp").read_text()

    def start_daemon(self, *command):
        self._keeper.stdin.write(f"{json.dumps(command)}\n".encode())
        self._keeper.stdin.flush()

    def switch_off(self):
        """When the first process ends, the kernel sends SIGKILL to all the others."""
        self._keeper.stdin.close()
        assert self._keeper.wait(60) == 0, f"the machine {self._name} did not end cleanly"


# The rest runs in the processes that `_Machine` starts.


def _keep(name, home, shared):
    """Run a machine in a cgroup of its own, and remove that cgroup afterwards."""
    test = os.getppid()
    _call_libc("unshare", _NEW_MOUNTS | _NEW_PIDS)
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # From here on, no mount shows outside.
    _mount_freezer()
    cgroup = _FREEZER / f"preempt-{home.name}-{name}"
    cgroup.mkdir()
    try:
        init = os.fork()
        if init == 0:
            _become_init(name, home, shared, cgroup)
        _, status = os.waitpid(init, 0)
    finally:
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
        if os.getppid() != test:  # The test was killed, so it cannot remove the cluster's files.
            shutil.rmtree(home, ignore_errors=True)
    sys.exit(os.waitstatus_to_exitcode(status))


def _become_init(name, home, shared, cgroup):
    """It never returns, because the clean-up in `_keep` is for the parent alone."""
    try:
        (cgroup / "cgroup.procs").write_text("0")
        _init(name, home, shared)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _init(name, home, shared):
    """Set the machine up, and then start each command that arrives on the standard input."""
    _call_libc("unshare", _NEW_MOUNTS | _NEW_CGROUPS | _NEW_HOST_NAME | _NEW_IPC | _NEW_NETWORK)
    socket.sethostname(name)
    _mount("proc", "/proc", kind="proc")
    # This mount shows only the machine's own cgroup. Otherwise the nodes would share the cgroup of a job.
    _mount_freezer()
    _mount_folders(shared)
    for file in (home / "etc").iterdir():
        _mount(file, f"/etc/{file.name}", flags=_BIND)
    signal.signal(signal.SIGCHLD, lambda *_: reap())
    (home / f"{name}.up").touch()
    for line in sys.stdin:
        subprocess.Popen(json.loads(line), stdin=subprocess.DEVNULL, cwd=home)


def _mount_folders(shared):
    """Give the machine empty local folders, and let every user reach the `shared` ones.

    A shared folder may lie below one that only root may enter, as a Python in root's home does. The machine
    gets an empty folder in place of that one, and the shared folder is mounted inside it again.
    """
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(shared)}
    for folder in _LOCAL_FOLDERS:
        _mount("tmpfs", folder, kind="tmpfs", options="mode=1777")
    for folder, handle in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                _mount("tmpfs", parent, kind="tmpfs", options="mode=755")
        folder.mkdir(parents=True, exist_ok=True)
        _mount(f"/proc/self/fd/{handle}", folder, flags=_BIND | _RECURSIVE)
        os.close(handle)


def _mount_freezer():
    """Slurm's plug-in for version 1 of cgroups needs only this controller, and no systemd."""
    _mount("tmpfs", _FREEZER.parent, kind="tmpfs", options="mode=755")
    _FREEZER.mkdir()
    _mount("cgroup", _FREEZER, kind="cgroup", options="freezer")


def _mount(source, target, *, kind="", flags=0, options=""):
    paths = os.fsencode(source), os.fsencode(target)
    _call_libc("mount", *paths, kind.encode(), ctypes.c_ulong(flags), options.encode())


def _call_libc(function, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args) != 0:
        error = ctypes.get_errno()
        raise OSError(error, f"{function}{args}: {os.strerror(error)}")


if __name__ == "__main__":
    os.umask(0o022)
    _keep(sys.argv[1], Path(sys.argv[2]), list(map(Path, sys.argv[3:])))
