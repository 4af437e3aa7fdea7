// Package tcp is the link on a connection's socket. It turns the stream into records
// and back, and carries the records that close a connection and change its path.
//
// It starts no goroutine. The engine runs one that reads records for the
// connection's whole life, and one that writes while there are any to send:
//
//	Reader.Next (unlocked), then Link.Process
//	Link.Fill, then Link.Write (unlocked), then Link.Written
//
// What is due is turned into records only when the socket can take them, so a peer
// that does not read costs no memory.
//
// Between hosts with several ports a [Journal] stands before Fill and Process, so that
// the same records can also take a tether.
package tcp
