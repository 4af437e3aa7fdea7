package rig

import (
	"runtime"
	"testing"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
)

// A Medium makes a rig for one kind of link, from a Config that says nothing of links.
type Medium func(t *testing.T, cfg conn.Config) *Rig

// Simulated is RDMA between two simulated devices of one kind.
func Simulated(profile simdev.Profile) Medium {
	return func(t *testing.T, cfg conn.Config) *Rig {
		cfg.Mode = conn.RequireRDMA
		return Simulate(t, profile, cfg)
	}
}

// Requiring is RDMA on a real device.
func Requiring(device string) Medium {
	return func(t *testing.T, cfg conn.Config) *Rig {
		cfg.Mode = conn.RequireRDMA
		return OnDevice(t, device, cfg)
	}
}

// RawTCP is the bare socket that a stream falls back to.
func RawTCP(t *testing.T, cfg conn.Config) *Rig {
	// The server has no device, and says so in answer to the hello.
	return SimulateHosts(t, []simdev.Profile{simdev.MLX5()}, nil, cfg, cfg).Expecting(TCP)
}

// TCPOnly is TCP by choice, with no attempt at RDMA.
func TCPOnly(t *testing.T, cfg conn.Config) *Rig {
	cfg.Mode = conn.TCPOnly
	return OnDevice(t, "", cfg)
}

// Sharing is shared memory between two hosts that have no device.
func Sharing(t *testing.T, cfg conn.Config) *Rig {
	if runtime.GOOS != "linux" {
		t.Skip("shared memory needs Linux")
	}
	cfg.SharedMemory = true
	return SimulateHosts(t, nil, nil, cfg, cfg).Expecting(SharedMemory)
}
