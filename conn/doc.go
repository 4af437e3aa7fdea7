// Package conn gives a Go service RDMA behind [net.Conn].
//
// Replace net.Dial with [Dial] and net.Listen with [Listen]. Every connection opens
// with a TCP handshake, which proves an RDMA path to the peer, and then sends its
// bytes over that path. If there is none, the connection falls back to TCP. If the
// path breaks later, it fails over to another port or to TCP, and loses no byte. On TCP
// [InfoOf] says why, and if the cause passes, the connection moves to RDMA. Either end
// may be a program without verbline. With [Config.SharedMemory], processes on one host
// use shared memory instead.
//
// The package's functions use the [Default] transport. [NewTransport] makes one
// with other settings, such as [RequireRDMA].
//
// Beyond [net.Conn], every connection is an [io.ReaderFrom] and an [io.WriterTo],
// and has the CloseWrite method of [net.TCPConn]. A program may exit right after
// Close. On RDMA, Close waits a few milliseconds for the peer to acknowledge what
// was written, and then leaves the rest to the kernel, as on TCP. If the socket has
// no room for that, or under [RequireRDMA], it waits for the peer instead, and
// returns an error if that stalls for a second.
// A program that exits without Close may lose its last writes.
//
// [Transport.DialMessages] and [Transport.ListenMessages] give a [MessageConn]
// instead, which keeps boundaries, moves a [Buffer] without copying it, and lets a
// peer read and write a [Window]. It falls back in the same way.
package conn
