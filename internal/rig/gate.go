package rig

import (
	"sync"

	"github.com/verbline/verbline/internal/verbs"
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

type gatedDriver struct {
	verbs.Driver
	gate *Gate
}

func (d gatedDriver) Open(name string) (verbs.Device, error) {
	device, err := d.Driver.Open(name)
	return gatedDevice{device, d.gate}, err
}

type gatedDevice struct {
	verbs.Device
	gate *Gate
}

func (d gatedDevice) NewCQ(depth int, tag uint64) (verbs.CQ, error) {
	cq, err := d.Device.NewCQ(depth, tag)
	if err != nil {
		return nil, err
	}
	return gatedCQ{cq, d.gate}, nil
}

func (d gatedDevice) NewQP(cq verbs.CQ, caps verbs.QPCaps, tag uint64) (verbs.QP, error) {
	return d.Device.NewQP(cq.(gatedCQ).CQ, caps, tag)
}

// A gatedCQ lets Poll through, which may be called with a mutex held. A goroutine
// that waited for that mutex would stop the clock.
type gatedCQ struct {
	verbs.CQ
	gate *Gate
}

func (c gatedCQ) Wait(out []verbs.Completion) (int, error) {
	defer c.gate.pass()
	return c.CQ.Wait(out)
}
