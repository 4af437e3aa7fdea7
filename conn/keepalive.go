package conn

import (
	"cmp"
	"net"
	"time"
)

const (
	// defaultKeepAlive is what package net's own settings come to.
	defaultKeepAlive = 150 * time.Second

	// The kernel counts in whole seconds, so the shortest keep-alive is a second of
	// silence and a second for each probe.
	keepAliveProbes = 3
	minKeepAlive    = (1 + keepAliveProbes) * time.Second
)

// keepAlive applies Config.KeepAlive. A socket that refuses still works.
func (t *Transport) keepAlive(socket net.Conn) {
	if tcp := tcpUnder(socket); tcp != nil && t.cfg.KeepAlive != 0 {
		interval := max(t.cfg.KeepAlive/(2*keepAliveProbes), time.Second).Truncate(time.Second)
		_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{
			Enable: t.cfg.KeepAlive > 0, Interval: interval, Count: keepAliveProbes,
			Idle: (t.cfg.KeepAlive - keepAliveProbes*interval).Truncate(time.Second),
		})
	}
}

// limitSilence turns TCP_USER_TIMEOUT on or off. While a record is in flight the
// kernel sends no keep-alive probes, and would retry for a quarter of an hour, so a
// connection on RDMA needs this limit too. It must be off while payload goes by
// TCP, where it would also cut off a peer that is paused with its buffers full.
func (t *Transport) limitSilence(socket net.Conn, on bool) {
	var limit time.Duration
	if on {
		limit = t.silenceLimit()
	}
	if tcp := tcpUnder(socket); tcp != nil {
		setUserTimeout(tcp, limit)
	}
}

// silenceLimit returns how long the peer's host may be silent, or 0 for no limit.
func (t *Transport) silenceLimit() time.Duration {
	return max(cmp.Or(t.cfg.KeepAlive, defaultKeepAlive), 0)
}

// vanished reports whether the peer's host has been silent for too long. It does
// the job of limitSilence while payload goes by TCP.
func (s *engineConn) vanished() bool {
	tcp, limit := tcpUnder(s.socket), s.t.silenceLimit()
	return tcp != nil && limit > 0 && unanswered(tcp) > limit
}

// A reacher is a socket in memory that knows what reaches knows of the kernel's.
type reacher interface {
	net.Conn
	Reaches() bool
}

// reachOf returns the engine's Config.Reaches, which is nil if nothing under the socket can tell.
func reachOf(socket net.Conn) func() bool {
	if tcp := tcpUnder(socket); tcp != nil {
		return func() bool { return reaches(tcp) }
	}
	if own, ok := unwrapAs[reacher](socket); ok {
		return own.Reaches
	}
	return nil
}

func tcpUnder(socket net.Conn) *net.TCPConn {
	tcp, _ := unwrapAs[*net.TCPConn](socket)
	return tcp
}
