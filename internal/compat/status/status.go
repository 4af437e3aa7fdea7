// Package status holds what the peer program reports to the tests that drive it.
// Both builds of the peer share it, so it uses no type of the library's.
package status

// A Peer is the state of one peer's three connections.
type Peer struct {
	Stream, Messages, Windows Conn

	// RepeatedPuts counts the Puts that ended with ErrUnknownOutcome and were made again.
	RepeatedPuts int

	Batches Batches
}

// Batches counts the bytes of whole batches. Both are 0 in a build that has no batches.
type Batches struct{ Bytes, OnDevice int64 }

// Conns returns the three connections.
func (p Peer) Conns() []Conn { return []Conn{p.Stream, p.Messages, p.Windows} }

// A Conn is the state of one end of a connection.
type Conn struct {
	RDMA      bool
	Device    string // Device is empty on TCP.
	Fallback  string // Fallback says why the connection is on TCP.
	Failovers int64

	// These count the bytes that this end has sent by each protocol.
	Eager, Rendezvous, Direct, OneSided, TCP int64
}
