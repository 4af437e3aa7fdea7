package simdev

import (
	"bytes"

	"github.com/verbline/verbline/internal/verbs"
)

// A Stray is a WRITE that the network holds up. Unlike a request that waits for a cut to be
// repaired, it outlives its sender's queue pair.
type Stray struct {
	f       *Fabric
	target  *qp
	request request
}

// HoldNextWrite cuts the cable of the next device to send a WRITE, just behind that WRITE.
func (f *Fabric) HoldNextWrite() *Stray {
	f.mu.Lock()
	defer f.unlock()
	f.stray = &Stray{f: f}
	return f.stray
}

// holds reports whether r, on its way from q to p, has become the stray.
func (f *Fabric) holds(q, p *qp, r *request) bool {
	if f.stray == nil || r.Op != verbs.OpWrite || r.Len == 0 {
		return false
	}
	f.stray.target, f.stray.request = p, request{Send: r.Send, data: bytes.Clone(r.data)}
	f.stray, q.d.a.cable.path = nil, pathCut
	return true
}

// Arrive lets the WRITE reach its target, which takes it unless its queue pair has been
// stopped or its key revoked. It reports whether there was one.
func (s *Stray) Arrive() (held bool) {
	s.f.mu.Lock()
	defer s.f.unlock()
	if p := s.target; p != nil && !p.closed && !p.dead() {
		p.serve(&s.request)
	}
	return s.target != nil
}
