// Package link has the interfaces between a connection's engine and what carries
// its frames.
//
// Every connection has the [Link] of package tcp, on the socket that it opened on.
// It may also have one [Polled] link at a time, which then carries the payload.
// Package rc makes one from a queue pair. The engine knows it only by these
// interfaces, and crosses them once for a batch of frames.
//
// A link takes bytes from the connection's [stream.Stream] and delivers bytes to it.
// It never locks, waits or reads the clock on the connection's behalf: the engine's
// lock is held during every call, unless the method says otherwise.
//
// A polled link lives through these calls, in this order:
//
//	Attach
//	Transmit, SendAtOnce, Poll, Wait, Process, SlowTick    any number of times
//	Stop        from here on, nothing is sent
//	Disconnect  nobody is polling by now, or will again
//	Drain
//	Close       before Drain's results are used, if Disconnect failed
//	Release
//
// A link that no engine takes over gets only Discard.
package link
