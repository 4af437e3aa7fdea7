package rig

import (
	"sync"
)

// A Gate holds up the goroutines that pass it while it is shut.
type Gate struct {
	opened sync.Cond
	shut   bool
}

// Set shuts or opens the gate.
func (g *Gate) Set(shut bool) {
	g.opened.L.Lock()
	defer g.opened.L.Unlock()
	g.shut = shut
	g.opened.Broadcast()
}

func (g *Gate) pass() {
	g.opened.L.Lock()
	defer g.opened.L.Unlock()
	for g.shut {
		g.opened.Wait()
	}
}
