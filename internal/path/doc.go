// Package path decides which link carries a connection's payload: the polled link,
// such as a queue pair, or the socket that the connection opened on.
//
// A [Path] is a comparable value with no I/O, goroutine or clock, so a test can
// copy it and try every interleaving. Its methods are events, and return the
// [Action] that the engine must then take.
//
//	          Accept             Attach
//	OnSocket --------> StandingBy ------> Active
//	   ^  ^   Decline      |                |  LinkFailed, or SwitchArrived
//	   |  +----------------+                v
//	   |                                 Draining
//	   |     SwitchArrived                  |  Drained: send our Switch
//	   +----------------- AwaitingOffset <--+
//
// In a failover each side stops its link, drains it, and sends a Switch with the
// offset that it has received. With both offsets known, each resends from the
// other's. A strict path fails at that point instead, unless the hosts have several
// ports. It is then Stranded, which is OnSocket with no payload, until it has a new link
// or its time-out has passed.
//
// A [Watch] judges the way that those records take, where a tether can stand in for the socket.
//
// While a new link is being proved it belongs to the handshake, and the path stays
// OnSocket. When the connection ends, or its tail begins, a link is Closing until it
// has been drained, and the path is then Closed.
package path
