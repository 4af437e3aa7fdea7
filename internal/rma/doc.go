// Package rma is remote memory access: the windows that each side exposes, and the
// one-sided operations on them.
//
// The [Target] owns this side's windows, and carries out the operations that the peer
// sends as items. The [Initiator] owns this side's operations, and keeps them in
// order. Neither waits: the engine blocks a caller, and this package wakes it by name
// when its own operation or window is ready.
//
// A Put or a Get goes through the link's [Device], wherever the window has a key on
// that link. The target's library does everything else, because a device's atomics
// are not atomic with the processor's, and some devices have none.
package rma
