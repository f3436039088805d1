"""Word trees and their builders. Private."""
