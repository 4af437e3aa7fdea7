// Package stream is one connection's bytes, whichever link carries them: their
// offsets, the byte window, what is kept for resending, and the end of each
// direction.
//
//	Write, message items --> Outbox --> a link
//	                                      |
//	Reader, item parser  <-- Stream <-----+
//
// It has no I/O, goroutine, lock or clock. Its methods are events, and what they
// ask of the engine they mark in a [due.Set].
//
//   - The application's side appends to the [Outbox], which keeps each byte until
//     the peer has acknowledged it.
//   - A link takes bytes from the outbox, and puts [Stream.Report] on every frame.
//     For an incoming frame it calls [Stream.Arrived] and then [Stream.Deliver].
//   - Deliver hands the bytes to a [Consumer]: a [Reader] for a net.Conn, or the
//     parser of package message.
//   - [Ending] says how far the connection is from its end. After Close, what is
//     unacknowledged may cross the socket as a tail; see [Stream.BeginTail].
package stream
