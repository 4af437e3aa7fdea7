// Package link has the interfaces between a connection's engine and what carries
// its frames.
//
// Every connection has the [Link] of package tcp, on the socket that it opened on.
// It may also have one [Polled] link at a time, which then carries the payload.
// Package rc makes one from a queue pair, and package shm from shared memory. The engine
// knows it only by these interfaces, and crosses them once for a batch of frames.
//
// # The life of a polled link
//
//	Attach
//	Transmit     and SendAtOnce, Poll, Wait, Process and SlowTick, any number of times
//	StopSending  a last Process may follow
//	Disconnect   nobody is polling by now, or will again
//	Drain        nothing is delivered after this
//	Destroy
//	Release
//
// A link that no engine takes over gets only Discard.
//
// The engine's lock is held during every call, unless the method says otherwise. Poll
// and Wait run without it, and so overlap Transmit and the rest. They only keep what
// they find, even a failure, for the Process that follows each of them.
//
// To give up, a link marks [due.LinkFailed], and may do so again with a better cause.
// The peer learns of it over the socket, so its end of the link need not notice.
//
// # Sending and receiving
//
// A link carries frames once and in order, until it fails. Each has some of the
// [stream.Stream]'s bytes, or none, and a report. The byte window bounds what is on
// its way, so a link needs flow control only for resources of its own. To send:
//
//	for s.Sendable() > 0 || s.ReportDue() {
//		payload := room[:min(len(room), s.Sendable())]
//		if len(payload) > 0 {
//			s.Out.Send(payload)
//		}
//		flags, ack, limit := s.Report()
//		// Send those four as one frame.
//	}
//
// For each frame that arrives, unless the peer has already broken the protocol:
//
//	if err := s.Arrived(len(payload), flags, ack, limit); err != nil {
//		s.ProtocolError(err)
//	} else if len(payload) > 0 {
//		s.Deliver(payload, false)
//	}
package link
