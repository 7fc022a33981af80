// Package reexec is a sandbox's init process, and the protocol that it speaks.
//
// Importing it is enough: when the owner re-executes its program as init, package
// early calls it from an initialiser, and it never returns. An embedding
// program's own initialisers thus cost nothing and see nothing. Nor have those of
// this package and its imports run, so init's code uses neither os nor any
// variable that needs more than a literal.
//
// # Sockets
//
// All are SOCK_SEQPACKET, one message a packet, with descriptors attached. A
// message too big for a packet travels in an attached memfd.
//
//   - The lifeline is descriptor 0, and 2 so that a crash reaches the owner as
//     text. The owner sends a [Setup] and a [Staged], and gets a [Reply]. When
//     it closes this, init ends every process, shuts the socket down, and exits.
//   - Descriptor 1 takes a [Start] for each command, which carries a session
//     socket. On that, init sends a [Reply] and later an [Exit], and takes any
//     number of [Control] messages. Closing the session ends the command.
//   - Descriptor 3 takes each [Call], which carries a socket for its [Reply].
//
// No reply comes on a shared socket, so several processes can hold 1 and 3.
//
// # Threads
//
// One thread loads the seccomp filter for itself and clones every command, which
// inherits it. Another reaps, and the main one watches the other sockets, so
// neither waits for a command that is slow to start. A fourth, started when it is
// first needed, answers the calls that the filter cannot judge.
package reexec
