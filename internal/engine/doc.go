// Package engine runs one end of a connection. The layers below it hold the
// connection's state and never wait for the peer. The engine has the lock, the timers and the
// goroutines, and passes events from one layer to another.
//
// One mutex guards an [Engine] and all its layers. Unexported methods expect it to be
// held unless they say otherwise. Two of them are all that a call needs to know:
//
//   - unlock does the work that the layers have marked as due: it transmits, wakes
//     callers, arms the timer, and sees that somebody will poll.
//   - wait does the same work, and then blocks the caller. If nobody is polling the
//     link, the caller does so while it waits.
//
// [Bytes] and [Messages] are the application's calls on the two kinds of connection.
// docs/architecture.md follows a Write, a failover and a Close through the layers.
package engine
