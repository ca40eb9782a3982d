"""The seccomp filter, which closes what namespaces and resource limits leave open.

Linux limits memory for each process, and does not limit root's processes at all. So a program gets threads,
but no second process.
"""

import errno
import struct

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # from linux/audit.h
# Each call's number on those two, from the kernel's unistd headers
CLONE, CLONE3 = (56, 220), (435, 435)
DENIED = {
    # other processes
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    # memory that is not counted as the process's own
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    # what no namespace hides: a virtual machine's host, and the user's keyring
    "socket": (41, 198),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
CLONE_THREAD, X32_CALLS = 0x10000, 0x40000000

# Classic BPF, as in seccomp(2): the instructions, the offsets in `seccomp_data`, and the results
LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16
ALLOW, FAIL_WITH, KILL = 0x7FFF0000, 0x00050000, 0x80000000


def seccomp_filter(machine: str) -> bytes:
    """Returns the compiled filter for one of `ARCHITECTURES`."""
    column, deny = list(ARCHITECTURES).index(machine), FAIL_WITH | errno.EPERM
    denied = [number for numbers in DENIED.values() if (number := numbers[column]) is not None]
    program = [
        _instruction(LOAD, ARCHITECTURE),
        _instruction(IF_EQUAL, ARCHITECTURES[machine], skip_if_true=1),
        _instruction(RETURN, KILL),
        _instruction(LOAD, NUMBER),
        _return_if(IF_AT_LEAST, X32_CALLS, KILL),
        *(_return_if(IF_EQUAL, number, deny) for number in denied),
        # A filter cannot read clone3's flags. On this error, libc uses clone instead.
        _return_if(IF_EQUAL, CLONE3[column], FAIL_WITH | errno.ENOSYS),
        _instruction(IF_EQUAL, CLONE[column], skip_if_true=1),
        _instruction(RETURN, ALLOW),
        _instruction(LOAD, FIRST_ARGUMENT),
        _return_if(IF_ANY_BIT, CLONE_THREAD, ALLOW),
        _instruction(RETURN, deny),
    ]
    return b"".join(program)


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _return_if(test: int, value: int, result: int) -> bytes:
    return _instruction(test, value, skip_if_false=1) + _instruction(RETURN, result)
